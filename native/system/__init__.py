"""OS calls behind one interface."""
