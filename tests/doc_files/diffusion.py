from tests.doc_files.images import prepare

__all__ = ["prepare"]
