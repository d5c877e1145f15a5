"""The conventions in which dialogues are written, each turned into a `Conversation`."""
