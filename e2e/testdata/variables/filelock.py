"""Has the names by which a wait in the library filelock is known."""


class FileLock:
    def acquire(self, lock_filename, block):
        block()


class SoftFileLock(FileLock):
    pass


class OwnSoftLock(SoftFileLock):
    pass
