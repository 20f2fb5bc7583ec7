post_hooks = []


def register_optimizer_step_post_hook(hook):
    post_hooks.append(hook)


class Optimizer:
    def step(self):
        for hook in post_hooks:
            hook(self, (), {})
