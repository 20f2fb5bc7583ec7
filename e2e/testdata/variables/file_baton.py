"""Has the names by which a wait in PyTorch's FileBaton is known."""


class FileBaton:
    def __init__(self, path):
        self.another_attribute = "another text"
        self.lock_file_path = path

    def wait(self, block):
        block()
