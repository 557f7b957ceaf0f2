"""What does rounding logits to float16 cost? Scores two arrays, with no run and no files."""

import numpy as np

import enginecompare

teacher = np.random.default_rng(0).normal(scale=4, size=(64, 32_000)).astype(np.float32)
scores = enginecompare.score_logits(teacher, teacher.astype(np.float16))
print(f"mean KL {scores.kl.mean():.1e} nats, worst row {scores.kl.argmax()}, top-1 agreement {scores.top1.mean():.0%}")
