package joblog

import (
	"fmt"
	"strings"
	"testing"
)

const (
	rayTrainError = "ray.train.WorkerGroupError: Training failed due to worker errors:\n"
	actorDeath    = `The actor died unexpectedly before finishing this task.
	class_name: Trainer
	actor_id: 9c22
	pid: 47
	ip: 192.0.2.7
`
)

func TestErrorsThatRayCarriesToItsDriver(t *testing.T) {
	const died = "The actor died unexpectedly before finishing this task."
	const repeated = " [repeated 2x across cluster]"
	for _, c := range []struct{ name, text, want string }{
		{
			"a task",
			uncaught + "ray.exceptions.RayTaskError(KeyError): ray::Trainer.step() (pid=47, ip=192.0.2.7)\n" +
				"  File \"/job/actor.py\", line 3, in step\n    read()\nKeyError: 1",
			"uncaught -1 KeyError: 1 @step (actor.py:3) from {Trainer.step 47}",
		},
		{
			"an actor that has died",
			uncaught + "ray.exceptions.ActorDiedError: " + actorDeath,
			"uncaught -1 ray.exceptions.ActorDiedError: " + died + " @load (data.py:14) from {Trainer 47}",
		},
		{
			"a rank of Ray Train",
			uncaught + rayTrainError + "[Rank 1 Error Snippet]:\n" + caught + "KeyError: 1",
			"uncaught 1 KeyError: 1 @load (data.py:14) from {RayTrainWorker 0}",
		},
		{
			"a rank of Ray Train that has died, and its victim",
			uncaught + rayTrainError + "[Rank 0 Error Snippet]:\n" + caught + "OSError: peer\n" +
				"[Rank 1 Error Snippet]:\nA worker health check failed.\n" + strings.Repeat("  more\n", 12) +
				actorDeath,
			"uncaught 0 OSError: peer @load (data.py:14) from {RayTrainWorker 0} | " +
				"uncaught 1 " + died + " from {Trainer 47}",
		},
		{
			"lines that Ray has summed up",
			strings.ReplaceAll(prefixed("(Trainer pid=47) ", caught+"KeyError: 1"), "\n", repeated+"\n"),
			"exception -1 KeyError: 1 @load (data.py:14) from { 0}",
		},
	} {
		r := newReader()
		readText(r, c.text)
		var texts []string
		for _, e := range r.Errors() {
			texts = append(texts, fmt.Sprint(describe([]Error{e}), " from ", e.RayWorker))
		}
		if got := strings.Join(texts, " | "); got != c.want {
			t.Errorf("%s:\n got %s\nwant %s", c.name, got, c.want)
		}
	}
}
