"""Saves a checkpoint from a rank whose training thread waits for another rank. docs/rescue.md is the user's page.

Begin with rescuer.py, which carries out the supervisor's requests. tracker.py knows whether the state is that of a
completed step, from what hooks.py tells it. script.py, lightning.py and transformers.py each save one kind of training.

A process imports this package only if it calls stepwatch.on_rescue, or if it runs a known trainer under --rescue.
"""


class RefusalError(Exception):
    """Says why this rank's state must not be saved. The message follows the words "rank N: " for the user."""
