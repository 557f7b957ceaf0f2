"""An engine from another package: a toy model that has learnt its window's bigrams by heart."""

from contextlib import nullcontext

import numpy as np

from enginecompare import Engine, Scorer


class BigramScorer(Scorer):
    def __init__(self, smoothing):
        self.smoothing = smoothing

    def facts(self):
        return {"version": "bigram 1", "settings": {"smoothing": self.smoothing}}

    def begin(self, job):
        self.vocab = job.vocab

    def rows(self, window):
        # Row r is the distribution after tokens[0..r]. Logits need not be normalised.
        for row in window.rows:
            followers = window.tokens[1:][window.tokens[:-1] == window.tokens[row]]
            yield np.log(np.bincount(followers, minlength=self.vocab) + self.smoothing)[None]


class BigramEngine(Engine):
    def scorer(self, endpoint):
        return nullcontext(BigramScorer(self.setup.settings(capture=True).get("smoothing", 0.001)))
