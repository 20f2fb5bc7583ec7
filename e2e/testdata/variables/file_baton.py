"""A stub of PyTorch's FileBaton, with the names by which stepwatch recognises a wait for a lock."""


class FileBaton:
    def __init__(self, path):
        self.another_attribute = "another text"
        self.lock_file_path = path

    def wait(self, block):
        block()
