"""A stub of the library filelock, with the names by which stepwatch recognises a wait for a lock."""


class FileLock:
    def acquire(self, lock_filename, block):
        block()


class SoftFileLock(FileLock):
    pass


class OwnSoftLock(SoftFileLock):
    pass
