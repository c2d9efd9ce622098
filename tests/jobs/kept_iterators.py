import inputs

dataset = inputs.blocks(1000, 64).shuffle(100).batch(2)
kept = []
for _epoch in range(10):
    iterator = iter(dataset)  # iterator
    for _ in range(5):
        next(iterator)
    kept.append(iterator)
