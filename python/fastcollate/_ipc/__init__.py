"""What travels between processes: batches, samples and datasets."""
