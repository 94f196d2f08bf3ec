"""Children that share a parent's many files are as separate as those with copies."""

from support.jails import CONTAINER, USERS, Mode, in_modes
from warmgraph.sandboxes.jail.plan import SHARED_FROM_FILES

pytestmark = in_modes([*(Mode("namespaces", user=user) for user in USERS), CONTAINER])

MANY_FILES = f"""
import os
open('a', 'w').write('0')
for number in range({SHARED_FROM_FILES}): os.mknod(f'/mnt/data/{{number}}')
"""


def test_no_run_changes_the_files_that_it_shares_or_sees_their_layers(jailed):
    snapshot = jailed.snapshot(MANY_FILES)
    code = """
is_old = [int(part) for part in os.uname().release.split('.')[:2]] < [6, 6]
assert ' /sandbox overlay ' in open('/proc/self/mounts').read() or is_old
print(len(os.listdir('/mnt/data')), open('a').read(), sorted({'upper', '0'} & {*os.listdir('..')}))
os.remove('/mnt/data/0'); open('a', 'a').write('1'); open('/tmp/new', 'x').close()
"""
    outputs = {jailed.output(code, snapshot=snapshot) for _ in range(4)}
    assert outputs == {f"{SHARED_FROM_FILES} 0 []\n"}
