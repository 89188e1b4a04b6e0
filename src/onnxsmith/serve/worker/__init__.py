"""The processes that run the models, so that no engine can take the server down."""
