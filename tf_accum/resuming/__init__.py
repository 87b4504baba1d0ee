"""What a Trainer and `BackupAndRestore` share: a run's folder, and all that is stored in it."""
