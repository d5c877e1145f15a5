"""Conversations through a chat template, with the spans that the assistant is trained on."""

from snugbatch.chat.template import ChatTemplate, Rendering

__all__ = ["ChatTemplate", "Rendering"]
