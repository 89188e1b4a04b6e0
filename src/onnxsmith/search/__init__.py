"""Propose candidates, try each in a worker process, choose."""
