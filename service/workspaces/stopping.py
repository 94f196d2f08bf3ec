"""Stops the workspaces that a ban or a revocation disallows, and keeps their files readable."""

import logging

from ...sandboxes.registry import WarmParentRegistry
from ...sandboxes.workspaces import Ended, Resident
from .manager import Workspaces
from .pausing import Pausing
from .saves.file_log import FileLog
from .saves.saving import SAVE_FAILURES, Saver
from .waking import Waking
from .workspace import Workspace

log = logging.getLogger(__name__)


class Stopping:
    """Stops workspaces, and opens readers of their files. `Workspaces` decides which to stop."""

    def __init__(
        self,
        registry: WarmParentRegistry,
        workspaces: Workspaces,
        saver: Saver,
        waking: Waking,
        pausing: Pausing,
    ) -> None:
        self._registry, self._workspaces, self._saver = registry, workspaces, saver
        self._waking, self._pausing = waking, pausing

    def stop(self, workspace: Workspace, reason: str) -> None:
        """Kill a disallowed workspace's processes now, and start saving its files.

        Its variables are not saved, since pickling would run its code.
        """
        resident = workspace.stop(reason)
        log.info("workspace %s was stopped: %s", workspace.id, reason)
        self._pausing.start_task(self._save_stopped(workspace, workspace.files, resident))

    def review_waking(self) -> None:
        """Kill the new processes of workspaces that are disallowed before they have woken."""
        self._waking.review()

    async def open_reader(self, workspace: Workspace) -> Resident:
        """Give a disallowed workspace a reader. The caller holds the workspace's gate."""
        workspace.close_reader("it is being replaced")
        size = self._workspaces.memory_for(1, await self._pausing.make_room_to_restore(workspace))
        with self._workspaces.memory_reserved(workspace.terms.owner, size):
            resident = await self._waking.open_reader(workspace)
        self._registry.charge(workspace)
        return resident

    async def _save_stopped(
        self, workspace: Workspace, files: FileLog, resident: Resident | None
    ) -> None:
        """Save the last changes to a stopped workspace's files, and then its record."""
        if resident:
            try:
                await self._saver.update_log(files, workspace, resident, "thorough")
            except (*SAVE_FAILURES, Ended) as cause:
                log.error("workspace %s could not be saved as it stopped: %s", workspace.id, cause)
                notice = f"Its latest changes to files may not have been saved: {cause}."
                workspace.news.notices.append(notice)
            finally:
                resident.close("it was stopped")
        workspace.news.lose_files(files.left_out)
        await self._saver.write_record_or_later(workspace)
