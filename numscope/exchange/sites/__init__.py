"""Works out the module, role, step and rank of each tensor, for every kind of source."""
