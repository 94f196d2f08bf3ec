"""The supply chain: OSV advisories come in as bans, and snapshots go out as bills of materials."""
