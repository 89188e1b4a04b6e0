"""One file per job, joining the packages below it."""
