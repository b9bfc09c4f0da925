"""Three ways to run a batch's stages: `inline`, on `clean_workers`, or with `user_code`."""
