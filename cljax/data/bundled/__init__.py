"""Files that ship with the package. NOTICE.md has their credits and licences."""
