import numpy as np

import shardwise as sw
from shardwise.examples.gpt2 import GPT2
from shardwise.examples.language import Tokenizer, generate, load_pretrained, train_step

name = "distilbert/distilgpt2"
tokenizer = Tokenizer(name)
model = load_pretrained(GPT2, name, sw.init_mesh((-1,), ("tp",)))
ids = tokenizer.encode("The capital of France is")
print(tokenizer.decode(ids + list(generate(model, ids, 6))))

optimizer = sw.optim.AdamW(model.named_parameters(), lr=5e-5)
print(float(train_step(model, optimizer, np.array([ids]))))
