"""What deferred sensors run in the triggerer."""
