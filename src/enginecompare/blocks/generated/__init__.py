"""Block Q's panel of generated text: the precision of any endpoint, from the replies that it sends."""
