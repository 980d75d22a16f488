"""A store's files, on a local disk or on S3, and their checksums."""
