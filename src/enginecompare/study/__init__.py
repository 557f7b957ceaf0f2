"""Result files outside a run, the published study's or ours: read into our records, and then analysed as any run."""
