"""Takes records from the training thread to the store, or to another sink, in the background."""
