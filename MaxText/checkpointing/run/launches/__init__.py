"""What lies in a run's `_launches/`: who may write, where the time went, requests, and skipped batches."""
