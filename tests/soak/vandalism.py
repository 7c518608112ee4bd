"""What the soak does to a job's files while the job is down."""

import shutil

from MaxText.runtime.storage import locate


class Vandal:
    def __init__(self, run, local_folders, dice):
        self.run, self.local, self.dice = run, local_folders, dice
        self.deeds = [self.damage, self.damage, self.damage_local, self.lose_local, self.swap_local]
        self.damaged = set()

    def harm(self, folder):
        files = [(folder / name, size) for name, size in sorted(folder.files().items()) if size]
        if not files:
            return False
        (file, size), fault = (
            self.dice.choice(files),
            self.dice.choice(["flip", "flip", "truncate", "delete"]),
        )
        data, place = bytearray(file.read_bytes()), self.dice.randrange(size)
        data[place] ^= 1 << self.dice.randrange(8)
        if fault == "delete":
            file.remove_file()
        else:
            file.write_bytes(bytes(data[:place] if fault == "truncate" else data))
        return True

    def whole_steps(self):
        run = locate(self.run.checkpoints)
        committed = [step for step in self.run.steps() if (run / f"{step}/commit_success.txt").is_file()]
        return [step for step in committed if step not in self.damaged]

    def damage(self):
        """The newest durable step that is still whole, with the local tier gone so that it is needed."""
        if len(steps := self.whole_steps()) < 2:
            return False
        self.damaged.add(steps[-1])
        self.lose_all_local()
        return self.harm(locate(self.run.checkpoints) / str(steps[-1]))

    def damage_local(self):
        return self.harm(locate(self.dice.choice(self.local)))

    def lose_local(self):
        existed = (folder := self.dice.choice(self.local)).exists()
        shutil.rmtree(folder, ignore_errors=True)
        return existed

    def lose_all_local(self):
        for folder in self.local:
            shutil.rmtree(folder, ignore_errors=True)

    def swap_local(self):
        one, other = self.dice.sample(self.local, 2)
        existed, spare = one.exists() or other.exists(), one.with_name("spare")
        for source, target in [(one, spare), (other, one), (spare, other)]:
            if source.exists():
                source.rename(target)
        return existed
