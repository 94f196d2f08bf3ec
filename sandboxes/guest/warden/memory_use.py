"""The memory that a cell's processes hold, added up from /proc where no cgroup counts it."""

from __future__ import annotations

from mmap import PAGESIZE
from time import monotonic

from ...jail.cell import Cell
from ..system import procfs
from ..system.memfds import Memfds
from ..system.shared_mappings import FillEstimator, SharedMapping, mappings_of

# Measuring a process that holds pandas takes a millisecond, so small changes are left to add up.
_MOST_UNMEASURED_BYTES = 16 << 20
# An estimate stands until the bounds have passed it by this share of the limit on memory.
_UNESTIMATED_SHARE = 1 / 8
# Runs that start within this time share one reading of the host. A run that sleeps has as long
# between two samples.
_START_READING_LASTS_S = 0.05


class MappingBounds:
    """Upper bounds on how much of a cell's shared mappings has been filled.

    Each page adds to the host's shared memory, and each one of an anonymous mapping takes a page
    fault in the cell. The bounds are cheap to follow, but rise with other programs' work too.
    """

    # This warden's last reading of the host at the start of a run, and when it is out of date.
    _start_reading = (0, 0)
    _start_reading_due = 0.0

    def __init__(self, guest: int) -> None:
        self.host_growth_bytes = 0
        self.faulted_bytes = 0
        if (now := monotonic()) >= MappingBounds._start_reading_due:
            MappingBounds._start_reading = procfs.host_shared_bytes()
            MappingBounds._start_reading_due = now + _START_READING_LASTS_S
        # The figures of the last sample.
        self._host_bytes, self._host_huge_bytes = MappingBounds._start_reading
        self._last_growth = 0
        self._pids = {guest}
        self._newest_pid = guest
        self._faults = 0

    def follow(self, members: dict[int, procfs.Stat], has_mappings: bool) -> None:
        """Add what may have been filled since the last sample. With no mappings, start afresh."""
        host, huge = procfs.host_shared_bytes()
        newest_pid = procfs.newest_pid()
        faults = sum(each.faults for each in members.values())
        growth = max(host - self._host_bytes, 0)  # which others' freeing must not undo
        self.host_growth_bytes = min(self.host_growth_bytes + growth, host)
        self.faulted_bytes += max(faults - self._faults, 0) * PAGESIZE
        self.faulted_bytes += max(huge - self._host_huge_bytes, 0)  # one fault fills a huge page
        # A process that nobody waits for takes its count of faults with it. A fork takes faults
        # too, which tells it from another program's where the PID namespace is the host's.
        may_have_forked = newest_pid != self._newest_pid and faults != self._faults
        if may_have_forked or members.keys() != self._pids:
            self.faulted_bytes += growth + self._last_growth  # the members were read earlier
        if not has_mappings:
            self.host_growth_bytes = self.faulted_bytes = growth = 0
        self._host_bytes, self._host_huge_bytes, self._last_growth = host, huge, growth
        self._pids, self._newest_pid, self._faults = set(members), newest_pid, faults

    def lower_to(self, filled_bytes: int) -> None:
        """Go on from a better figure for what has been filled so far."""
        self.host_growth_bytes = min(self.host_growth_bytes, filled_bytes)
        self.faulted_bytes = min(self.faulted_bytes, filled_bytes)


class MemoryUse:
    """Adds a cell's heaps, memfds, shared mappings and files in memory, without its parent's.

    A shared mapping counts at its full length, or at its `MappingBounds` if those are less. If
    that would put the cell over its limit, it counts at an estimate from its own pages.
    """

    _bounds: MappingBounds  # from `start` on

    def __init__(
        self, cell: Cell, mapped_bytes: int, resident_bytes: int, inherited_bytes: int, stdin: int
    ) -> None:
        """Take the guest's sizes before its job: all it maps, all resident, and its heap."""
        self._cell = cell
        self._inherited_bytes = inherited_bytes
        self._memfds = Memfds(ignored=stdin)  # which the warden filled
        self.estimator = FillEstimator()
        self._estimated_bytes: int | None = None
        # When last measured. Taking the faults so far as the job's can only bring that forward.
        self._activity: dict[int, tuple[int, ...]] = {
            cell.guest: (0, mapped_bytes, resident_bytes // PAGESIZE)
        }
        self._heap_bytes = 0
        self._resident_shared_bytes = 0
        self._mappings: list[SharedMapping] = []
        self._lengths: dict[int, int] = {}  # of the objects that those map, by inode

    def start(self) -> None:
        """Begin to follow the host. What it did while the guest waited is not the guest's."""
        self._bounds = MappingBounds(self._cell.guest)

    def close(self) -> None:
        """Close the descriptors that it holds of the cell's memfds."""
        self._memfds.close()

    def has_mappings(self) -> bool:
        """Return whether the last measurement found a shared mapping."""
        return bool(self._mappings)

    def follow_host(self, members: dict[int, procfs.Stat]) -> None:
        """Bring the bounds on the shared mappings up to date."""
        self._bounds.follow(members, self.has_mappings())

    def total_bytes(self, members: dict[int, procfs.Stat], file_bytes: int, limit: int) -> int:
        """Return the memory that these processes hold now, given that of their files.

        Far from the limit, the figure may lack a lone guest's last few MiB.
        """
        activity = {pid: stat.memory_activity for pid, stat in members.items()}
        has_closed_memfd = self._memfds.look(members)
        room_bytes = limit - file_bytes - sum(self._memfds.sizes().values())
        must_measure = activity != self._activity and not self._can_wait(activity, room_bytes)
        if must_measure or has_closed_memfd:
            self._activity = activity
            self._measure_processes(list(members))
        self.follow_host(members)
        memfds = self._memfds.sizes()
        shared = file_bytes + sum(memfds.values())
        unknown = {inode: size for inode, size in self._lengths.items() if inode not in memfds}
        shared += self._filled_bytes(unknown, limit - self._heap_bytes - shared, limit)
        resident_shared = self._resident_shared_bytes - self.estimator.added_bytes()
        return self._heap_bytes + max(shared, resident_shared)

    def _filled_bytes(self, lengths: dict[int, int], room_bytes: int, limit: int) -> int:
        """Return what to count of the objects, with these lengths, whose sizes cannot be read."""
        mapped_memfds = {each.inode for each in self._mappings if each.is_memfd}
        # A memfd can be filled with no page fault, and then mapped and closed.
        memfds = {inode: size for inode, size in lengths.items() if inode in mapped_memfds}
        closed = sum(memfds.values())
        anonymous = min(sum(lengths.values()) - closed, self._bounds.faulted_bytes)
        bound = min(closed + anonymous, self._bounds.host_growth_bytes)
        if not 0 <= room_bytes < bound:  # a better figure could not change the verdict
            return bound
        estimate = self._estimated_bytes
        unestimated_bytes = limit * _UNESTIMATED_SHARE
        if estimate is not None and bound - unestimated_bytes <= estimate <= room_bytes:
            return estimate
        # A probe misses pages that were allocated and never written. A memfd that had time to get
        # many of those was open at a sample, but many small ones can all have gone unseen.
        small = {inode: size for inode, size in memfds.items() if size <= limit}
        probed = {inode: size for inode, size in lengths.items() if inode not in small}
        small_bytes = sum(small.values())
        filled = self.estimator.filled_bytes(
            probed, self._mappings, room_bytes - small_bytes, limit
        )
        self._activity = {}  # so the next sample finds any mapping that has gone meanwhile
        if filled is None:
            return bound
        self._estimated_bytes = filled + small_bytes
        self._bounds.lower_to(self._estimated_bytes)
        return min(bound, self._estimated_bytes)

    def _can_wait(self, activity: dict[int, tuple[int, ...]], room_bytes: int) -> bool:
        """Return whether the guest is alone, has changed little, and cannot be over its limit.

        All its resident pages must fit in `room_bytes`, even those of its parent. It can replace
        those with huge pages of its own, with few faults and no change in its size.
        """
        guest = self._cell.guest
        if self._mappings or not activity.keys() == self._activity.keys() == {guest}:
            return False
        faults, mapped_bytes, pages = activity[guest]
        old_faults, old_mapped_bytes, old_pages = self._activity[guest]
        changed_bytes = max(faults - old_faults, abs(pages - old_pages)) * PAGESIZE
        changed_bytes += abs(mapped_bytes - old_mapped_bytes)
        largest_bytes = max(pages, old_pages) * PAGESIZE + changed_bytes
        return changed_bytes < _MOST_UNMEASURED_BYTES and largest_bytes < room_bytes

    def _measure_processes(self, pids: list[int]) -> None:
        """Read the heaps and mappings, which takes a walk over every page."""
        private = proportional = largest = resident_shared = 0
        mappings: list[SharedMapping] = []
        for pid in pids:
            largest = max(largest, *procfs.sizes(pid, "status", b"RssAnon"))
            dirty, anonymous, shared = procfs.sizes(
                pid, "smaps_rollup", b"Private_Dirty", b"Pss_Anon", b"Pss_Shmem"
            )
            private += max(min(dirty - shared, anonymous), 0)
            proportional += anonymous
            resident_shared += shared
            mappings += mappings_of(pid)
        # Each is a lower bound: pages that only one process has, or all pages but the parent's.
        self._heap_bytes = max(
            private - self._cell.touched_bytes,
            max(proportional, largest) - self._inherited_bytes,
            0,
        )
        self._resident_shared_bytes = resident_shared
        self._note_mappings(mappings)

    def _note_mappings(self, mappings: list[SharedMapping]) -> None:
        """Record the cell's shared mappings, and forget the objects that none of them maps."""
        lengths: dict[int, int] = {}
        for each in mappings:
            # Unmapping a part frees none of it.
            known = max(lengths.get(each.inode, 0), self._lengths.get(each.inode, 0))
            lengths[each.inode] = max(each.extent, known)
        if self._lengths.keys() - lengths.keys():
            self._estimated_bytes = None
        self._mappings, self._lengths = mappings, lengths
        self._memfds.release_unless(lengths)
        self.estimator.forget_unless(set(lengths))
