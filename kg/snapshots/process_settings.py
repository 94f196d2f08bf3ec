"""The ontology's descriptions of libraries' settings, which a save of a workspace is given."""

from ..core.store import QuadStore

_FIELDS = ("name", "module", "read", "write")


def process_settings(store: QuadStore) -> list[dict[str, str]]:
    """Return the fields of each :ProcessSetting, by the names that process_settings.rq gives."""
    return [{name: row[name].value for name in _FIELDS} for row in store.select("process_settings")]
