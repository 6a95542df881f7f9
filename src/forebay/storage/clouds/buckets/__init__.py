"""S3, Google Cloud Storage and Azure: signing in, listing and reading."""
