"""Rewrites that the engines miss. All but token merging keep the answers, up to rounding."""
