"""The file layouts that the published study and its engines fix. Blocks read and write them through these."""
