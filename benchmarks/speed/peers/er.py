"""Experience replay as a plain PyTorch loop."""

from torch.nn.functional import cross_entropy

from benchmarks.speed.peers.common import Learn, Reservoir, Task, classifier, descend, sgd


def er(task: Task) -> Learn:
    model, buffer = classifier(task.work).to(task.device), Reservoir(task)
    optimizer = sgd(model, task.work)

    def learn() -> tuple[int, float]:
        for batch in task.batches(task.work.steps):
            images, labels = buffer.with_replay(*batch)
            loss = cross_entropy(model(images.float().div_(255)), labels)
            descend(optimizer, loss)
            buffer.add(*batch)
        return task.work.steps, loss.item()

    return learn
