"""Other machines, on Ray. Only this package and `serve.worker.replicas` import it."""
