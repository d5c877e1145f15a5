"""Dialogues with images: a field, its reader, and what each family of vision-language models takes."""
