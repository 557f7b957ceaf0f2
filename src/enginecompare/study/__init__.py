"""The published study's own layouts, names and rules, kept so that results can be laid beside its files."""
