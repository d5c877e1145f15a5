"""Any tokenizer that a user may hand to a build, behind one interface."""
