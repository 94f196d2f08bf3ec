"""A workspace's files, with and without asyncio."""

from .entries import DirectoryEntry
from .transport import AsyncTransport, Transport
from .wire import files, transfers
from .wire.calls import Call
from .wire.transfers import LocalDirectory, LocalFile


class FileMethods:
    """The methods of `Workspace` for its files.

    A path is absolute, or starts from the work directory. Links are followed as the workspace's own
    code would follow them. A `Refused` for a path has the error's name in `problem["errno"]`.
    """

    id: str
    _transport: Transport

    def upload(self, path: str, content: bytes | str) -> None:
        """Write a file, whole or not at all. An old one's mode is kept. Text is saved as UTF-8."""
        self._transport.send(files.upload(self.id, path, content))

    def upload_from(self, path: str, source: LocalFile) -> None:
        """Write `path` from a local path or binary file, in chunks."""
        with transfers.reading(source) as file:
            self._transport.send(files.upload(self.id, path, transfers.chunks(file)))

    def download(self, path: str) -> bytes:
        """Return the content of a file."""
        return self._transport.send(files.download(self.id, path))

    def download_to(self, path: str, target: LocalFile) -> None:
        """Copy `path` to a local binary file, or to a path, which is replaced atomically."""
        self._save(files.download(self.id, path), target)

    def entries(self, path: str = "", depth: int = 1) -> list[DirectoryEntry]:
        """List a directory to this depth, in order of name. Each path begins with `path`."""
        return self._transport.send(files.entries(self.id, path, depth))

    def stat(self, path: str, follow_links: bool = True) -> DirectoryEntry:
        """Describe what is at a path."""
        return self._transport.send(files.stat(self.id, path, follow_links))

    def mkdir(self, path: str) -> bool:
        """Make a directory and those above it. Returns False if it was there already."""
        return self._transport.send(files.make_directory(self.id, path))

    def rename(self, path: str, to: str) -> None:
        """Move a file or a directory to `to`, in place of any file there."""
        self._transport.send(files.rename(self.id, path, to))

    def remove(self, path: str, recursive: bool = False) -> None:
        """Remove a file, a link or an empty directory; with `recursive`, any directory."""
        self._transport.send(files.remove(self.id, path, recursive))

    def upload_archive(self, path: str, source: LocalFile) -> None:
        """Add the members of a local tar file, compressed or not, to the directory `path`."""
        with transfers.reading(source) as file:
            self._transport.send(files.upload_archive(self.id, path, transfers.chunks(file)))

    def download_archive(self, path: str, target: LocalFile) -> None:
        """Write what is in the directory `path` to a local tar file."""
        self._save(files.download_archive(self.id, path), target)

    def upload_directory(self, path: str, source: LocalDirectory) -> None:
        """Add what is in a local directory to the directory `path`, with its modes and links."""
        with transfers.packed(source) as archive:
            self.upload_archive(path, archive)

    def download_directory(self, path: str, target: LocalDirectory) -> None:
        """Add what is in the directory `path` to a local one. No link may lead out of it."""
        with transfers.scratch_file() as archive:
            self.download_archive(path, archive)
            transfers.unpack(archive, target)

    def _save(self, call: Call[bytes] | Call[None], target: LocalFile) -> None:
        with self._transport.receiving(call) as response, transfers.writing(target) as file:
            file.writelines(response.iter_bytes())


class AsyncFileMethods:
    """The methods of `AsyncWorkspace` for its files. See `FileMethods`."""

    id: str
    _transport: AsyncTransport

    async def upload(self, path: str, content: bytes | str) -> None:
        """Write a file, whole or not at all. An old one's mode is kept. Text is saved as UTF-8."""
        await self._transport.send(files.upload(self.id, path, content))

    async def upload_from(self, path: str, source: LocalFile) -> None:
        """Write `path` from a local path or binary file, in chunks."""
        with transfers.reading(source) as file:
            await self._transport.send(files.upload(self.id, path, transfers.async_chunks(file)))

    async def download(self, path: str) -> bytes:
        """Return the content of a file."""
        return await self._transport.send(files.download(self.id, path))

    async def download_to(self, path: str, target: LocalFile) -> None:
        """Copy `path` to a local binary file, or to a path, which is replaced atomically."""
        await self._save(files.download(self.id, path), target)

    async def entries(self, path: str = "", depth: int = 1) -> list[DirectoryEntry]:
        """List a directory to this depth, in order of name."""
        return await self._transport.send(files.entries(self.id, path, depth))

    async def stat(self, path: str, follow_links: bool = True) -> DirectoryEntry:
        """Describe what is at a path."""
        return await self._transport.send(files.stat(self.id, path, follow_links))

    async def mkdir(self, path: str) -> bool:
        """Make a directory and those above it. Returns False if it was there already."""
        return await self._transport.send(files.make_directory(self.id, path))

    async def rename(self, path: str, to: str) -> None:
        """Move a file or a directory to `to`, in place of any file there."""
        await self._transport.send(files.rename(self.id, path, to))

    async def remove(self, path: str, recursive: bool = False) -> None:
        """Remove a file, a link or an empty directory; with `recursive`, any directory."""
        await self._transport.send(files.remove(self.id, path, recursive))

    async def upload_archive(self, path: str, source: LocalFile) -> None:
        """Add the members of a local tar file, compressed or not, to the directory `path`."""
        with transfers.reading(source) as file:
            call = files.upload_archive(self.id, path, transfers.async_chunks(file))
            await self._transport.send(call)

    async def download_archive(self, path: str, target: LocalFile) -> None:
        """Write what is in the directory `path` to a local tar file."""
        await self._save(files.download_archive(self.id, path), target)

    async def upload_directory(self, path: str, source: LocalDirectory) -> None:
        """Add what is in a local directory to the directory `path`, with its modes and links."""
        from asyncio import to_thread

        with await to_thread(transfers.packed, source) as archive:
            await self.upload_archive(path, archive)

    async def download_directory(self, path: str, target: LocalDirectory) -> None:
        """Add what is in the directory `path` to a local one. No link may lead out of it."""
        from asyncio import to_thread

        with transfers.scratch_file() as archive:
            await self.download_archive(path, archive)
            await to_thread(transfers.unpack, archive, target)

    async def _save(self, call: Call[bytes] | Call[None], target: LocalFile) -> None:
        from asyncio import to_thread

        async with self._transport.receiving(call) as response:
            with transfers.writing(target) as file:
                async for chunk in response.aiter_bytes():
                    await to_thread(file.write, chunk)
