"""The inference engines. They offer recipes, load and run; they never judge themselves."""
