"""Where windows are kept: on one device, on replicas in sync, or on parameter servers."""
