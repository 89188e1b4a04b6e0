"""The bundle on disk, and the session that runs it."""
