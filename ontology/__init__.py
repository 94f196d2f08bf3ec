"""The shipped ontology and its SHACL shapes. Data only: `kg` reads these files."""
