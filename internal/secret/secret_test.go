package secret

import (
	"encoding/json"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"
)

// All secrets in these tests are invented.
const token = "Zq7mK2vXw9LpR4tYb8NcD3fGh6Js"

// redactorFor returns a redactor that has learned the secrets of an environment.
func redactorFor(environment ...string) *Redactor {
	redactor := &Redactor{}
	redactor.LearnEnvironment(environment)
	return redactor
}

// wantRedacted checks the redaction of a text, and that a second pass changes nothing.
func wantRedacted(t *testing.T, redactor *Redactor, text, want string) {
	t.Helper()
	got := redactor.Redact(text)
	if got != want {
		t.Errorf("%q becomes %q, want %q", text, got, want)
	}
	again := redactor.Redact(got)
	if again != got {
		t.Errorf("a second pass turns %q into %q", got, again)
	}
}

func TestNamesOfSecretVariables(t *testing.T) {
	for name := range strings.FieldsSeq(`
		HF_TOKEN HUGGING_FACE_HUB_TOKEN HFTOKEN HF_TOKEN_2 HF_TOKEN_WRITE WANDB_API_KEY OPENAI_API_KEYS
		AWS_SECRET_ACCESS_KEY AWS_ACCESS_KEY_ID AWS_SESSION_TOKEN PGPASSWORD MYSQL_PWD DB_PASS SECRET_KEY_BASE
		SLACK_WEBHOOK_URL GITHUB_PAT NEPTUNE_API_TOKEN COMET_KEY apiKey npm_config__authToken GPG_PASSPHRASE
		API_TOKENS INPUT_TOKEN INPUT_KEY SECRETVALUE TOKENVALUE MYPASSWORDS SLURM_JWT SSHPASS
	`) {
		wantRedacted(t, redactorFor(name+"="+token), name+" is "+token, name+" is [redacted]")
	}
}

func TestVariablesThatAreNoSecrets(t *testing.T) {
	for _, entry := range []string{
		"TOKENIZER_NAME=meta-llama/Llama-3.1-8B", "TOKENIZER=gpt2-medium", "HF_TOKENIZER_REVISION=0e9e39f249a1",
		"TOKENIZERS_PARALLELISM=false", "MAX_TOKENS=4096000000", "TRAIN_TOKENS=300_billion",
		"PAD_TOKEN=<|finetune_right_pad_id|>", "EOS_TOKEN=end_of_text", "TIKTOKEN_CACHE_DIR=cache/tiktoken-1",
		"TIKTOKEN_ENCODING=cl100k_base", "HF_TOKEN_PATH=secrets/hf-1", "TOKEN_BUDGET=15-trillion",
		"HF_HUB_DISABLE_IMPLICIT_TOKEN=true", "GOOGLE_APPLICATION_CREDENTIALS=/home/me/key.json",
		"SSH_AUTH_SOCK=/tmp/ssh-Ab12Cd34/agent.1", "CACHE_KEY=2026-12-25", "CACHE_KEY=2026-12-25T11:07:10Z",
		"SORT_KEY=Eval-Loss-1", "MODEL_KEY=state_dict", "PWD=/home/Me2/projects/Training",
		"KEYBOARD_LAYOUT=de-latin1", "MONKEY=patch-everything", "SECRET_NAME=train-stepwatch", "OPENAI_API_KEY=EMPTY",
	} {
		_, value, _ := strings.Cut(entry, "=")
		wantRedacted(t, redactorFor(entry), "using "+value, "using "+value)
	}
}

func TestValuesOfEveryShape(t *testing.T) {
	for _, value := range []string{
		"correcthorsebattery", "8374920156", "hunter2", "/K7mDENGbPxRfiCYz9Tq+Ab3dE5gH8jK1mN4pQ6s", `a"b\c'd<e>&f 1`,
		"pässwörter-für-alle", "$ecret-w0rd", "redacted", "two words", "https://chat.example/hooks/x9k2m4q8z1w7",
	} {
		redactor := redactorFor("DB_PASSWORD=" + value + "\n")
		asJSON, _ := json.Marshal(value)
		wantRedacted(t, redactor, "got "+value+" here", "got [redacted] here")
		wantRedacted(t, redactor, string(asJSON), `"[redacted]"`)
		wantRedacted(t, redactor, strconv.Quote(value), `"[redacted]"`)
		if !strings.Contains(value, "://") {
			wantRedacted(t, redactor, "?q="+url.QueryEscape(value), "?q=[redacted]")
		}
	}
}

func TestOrdinaryTextNearASecretStays(t *testing.T) {
	redactor := redactorFor("PASSWORD=hunter2", "API_KEY=training-9f8e7d6c",
		"WEBHOOK_URL=https://chat.example.org/hooks/x9k2m4q8z1w7")
	for _, text := range []string{
		"hunter22", "start training", "training-loss is 3", "cannot reach https://chat.example.org/status",
	} {
		wantRedacted(t, redactor, text, text)
	}
	wantRedacted(t, redactor, "with url: /hooks/x9k2m4q8z1w7 (", "with url: /[redacted] (")
}

func TestPasswordInAnyVariable(t *testing.T) {
	redactor := redactorFor("https_proxy=http://me:pr0xy%21word@proxy:3128",
		`CONTACT={"secret":"`+token+`","attempt":1}`)
	wantRedacted(t, redactor, "tried pr0xy!word at proxy:3128", "tried [redacted] at proxy:3128")
	wantRedacted(t, redactor, token, Marker)
}

func TestValueOfManyLines(t *testing.T) {
	lines := []string{"first Line1", "  " + token, "Ab3=", "bravo"}
	value := strings.Join(lines, "\r\n")
	redactor := redactorFor("PRIVATE_KEY=" + value)
	for _, line := range lines {
		wantRedacted(t, redactor, strings.TrimSpace(line), Marker)
	}
	wantRedacted(t, redactor, value, Marker)
	wantRedacted(t, redactor, "ValueError: "+strings.Join(strings.Fields(value), " "), "ValueError: [redacted]")
	wantRedacted(t, redactor, "KeyError: '"+strings.ReplaceAll(value, "\r\n", `\r\n`)+"'", "KeyError: '[redacted]'")
}

func TestValueThatSomeoneElseHasCut(t *testing.T) {
	redactor := redactorFor("HF_TOKEN=" + token)
	for length := minLength; length <= len(token); length++ {
		wantRedacted(t, redactor, "Error: "+token[:length], "Error: [redacted]")
		wantRedacted(t, redactor, "Error: "+token[:length]+"; rank 1 waits", "Error: [redacted]; rank 1 waits")
	}
	wantRedacted(t, redactor, "│ "+token[14:]+" │", "│ [redacted] │")
}

func TestSliceLeavesNoPartOfASecret(t *testing.T) {
	redactor := redactorFor("PASSWORD=correcthorsebattery")
	for _, c := range []struct{ before, secret, after string }{
		{"it is ", "correcthorsebattery", " indeed"},
		{"at https://me:", "unknown-to-us", "@host/x"},
	} {
		text := c.before + c.secret + c.after
		for cut := len(c.before) + 1; cut < len(c.before+c.secret); cut++ {
			got := []string{redactor.Slice(text, 0, cut), redactor.Slice(text, cut, 999)}
			if !slices.Equal(got, []string{c.before + Marker, Marker + c.after}) {
				t.Errorf("a cut at %d gives %q", cut, got)
			}
		}
	}
}

func TestAnotherRedactorLearnsOnlyWhatIsInTheText(t *testing.T) {
	text := "rank 1 failed with " + token[:9]
	pieces := redactorFor("HF_TOKEN="+token, "PASSWORD=never-printed").KnownIn(text)
	if !slices.Equal(pieces, []string{token[:9]}) {
		t.Fatalf("the pieces are %q", pieces)
	}
	leader := &Redactor{}
	leader.Learn(pieces...)
	wantRedacted(t, leader, "n1: "+text+" today", "n1: rank 1 failed with [redacted] today")
}

// In the patterns of the next tests, § stands for the secret.
func TestUnknownSecretsInOutput(t *testing.T) {
	for _, pattern := range []string{
		"fatal: cannot read https://me:§@git.example/repo", "https://§@git.example/repo", "redis://:§@cache:6379/0",
		"GET /file?X-Amz-Security-Token=§&part=1", "Authorization: Bearer §", `{"api_key": "§", "lr": 3}`,
		"WANDB_API_KEY=§", "Namespace(hub_token='§', seed=1)", "Command '['python', '--api-key', '§']' failed",
		"+ wandb login §", "  password: §", "https://hooks.slack.com/services/§",
	} {
		wantRedacted(t, &Redactor{}, strings.ReplaceAll(pattern, "§", token), strings.ReplaceAll(pattern, "§", Marker))
	}
	wantRedacted(t, &Redactor{}, "Invalid user token hf_"+token+".", "Invalid user token [redacted].")
	wantRedacted(t, &Redactor{}, "cloning with glpat-"+"Zq7mK2vXw-LpR4tY_8Nc", "cloning with [redacted]")
}

func TestOrdinaryOutputStays(t *testing.T) {
	for _, text := range []string{
		"model = load(name, token=args.hf_token)", "password = getpass2()", "KeyError: 'model.layers.0.weight'",
		"Unexpected key: layers.10.bias", "tokens: 12345678 tokens/s: 1.2e+05", "next_token=tensor([[50256]])",
		"pad_token='<|reserved_special_token_0|>'", "token: 1234567890",
		`File "hf_hub_download_with_many_retries.py", line 3, in get_token`,
		"loading hf_Llama-3-8B-Instruct-finetuned", "task-0123456789abcdefghijklm",
		"git+https://git.example:8443/org/repo@v1.2", "ssh://git@git.example/repo",
		"docker://ubuntu:24.04@sha256:0123abcd", "val:recall@10 0.5", "http://[::1]:8000/a@b",
		"2026-12-25T11:07:10Z me@node1:~$", "abfss://training-data-2026-archive@account.example/x",
	} {
		wantRedacted(t, &Redactor{}, text, text)
	}
}

func TestSecretsInCommands(t *testing.T) {
	// A vertical bar separates the words of a command.
	for _, pattern := range []string{
		"--api-key=§", "--api-key|§|--lr|3", "-password|§", "--hf_token|§", "--hub_token=§", "wandb.api_key=§",
		"++logger.wandb.apiKey=§", "--trainer.logger.init_args.api_key|§", "env|HF_TOKEN=§|python",
		"--env|WANDB_API_KEY=§", "--env=WANDB_API_KEY=§", "srun|--export=ALL,HF_TOKEN=§,SEED=1",
		"--db|postgresql://me:§@db:5432/runs", "--proxy=me:§@proxy:3128", "me:§@host",
		"--uri=https://me@mail.example:§@host/x", `--config={"api_key":"§","lr":3}`, `--config|{"token": "§"}`,
		"sh|-c|python train.py --api-key § --lr 3", "sh|-c|python train.py --api-key=§; echo done",
		"bash|-lc|HF_TOKEN=§ python train.py", `sh|-c|export HF_TOKEN="§" && python train.py`,
		"sh|-c|python train.py --api-key \\\n  '§'\n", "sh|-c|python train.py wandb.api_key=§>log",
		`sh|-c|ssh n1 "python train.py --password \"§\""`, `sh|-c|curl -H "X-Api-Key: §" host`,
		"sh|-c|(train --token §)", "ssh|n1|HF_TOKEN=§ python train.py", "sh|-c|curl -u me:§ host",
		"curl|--user|me:§|host",
	} {
		for _, value := range []string{token, "pw", "12345678", "lowercaseword"} {
			command := strings.Split(strings.ReplaceAll(pattern, "§", value), "|")
			redactor := &Redactor{}
			redactor.LearnCommand(command)
			redacted := redactor.RedactCommand(command)
			want := strings.ReplaceAll(pattern, "§", Marker)
			if strings.Join(redacted, "|") != want || !slices.Equal(redactor.RedactCommand(redacted), redacted) {
				t.Errorf("%q becomes %q", command, redacted)
			}
			if len(value) >= wordLength {
				wantRedacted(t, redactor, "saw "+value, "saw "+Marker)
			}
		}
	}
}

func TestAwkwardValuesInCommands(t *testing.T) {
	for given, want := range map[string]string{
		"--password=two words;&":                  "--password=[redacted]",
		"env|DB_PASSWORD=two words|train":         "env|DB_PASSWORD=[redacted]|train",
		"--api-key|-" + token:                     "--api-key|[redacted]",
		"--key|" + token:                          "--key|[redacted]",
		"--use_auth_token|" + token:               "--use_auth_token|[redacted]",
		"wandb|login|" + token:                    "wandb|login|[redacted]",
		"s3://me:a/b+c@d@bucket/x@y":              "s3://me:[redacted]@bucket/x@y",
		`sh|-c|train --password two\ words --x`:   "sh|-c|train --password [redacted] --x",
		`sh|-c|train --password 'two words' --x`:  "sh|-c|train --password '[redacted]' --x",
		`sh|-c|train --password 'it'\''s me' --x`: "sh|-c|train --password '[redacted]' --x",
		`sh|-c|train "--password=two words" --x`:  `sh|-c|train "--password=[redacted]" --x`,
	} {
		got := strings.Join((&Redactor{}).RedactCommand(strings.Split(given, "|")), "|")
		if got != want {
			t.Errorf("%q becomes %q, want %q", given, got, want)
		}
	}
}

func TestTrainersCommandsStay(t *testing.T) {
	for _, line := range []string{
		"--max-tokens 4096 --max_new_tokens=512 --tokenizer meta-llama/Llama-3.1-8B " +
			"--tokenizer-type GPTSentencePieceTokenizer",
		"--pad-token <pad> --eos_token </s> --unk-token UNK --bos_token_id 128000 " +
			"--mask-token [MASK] --placeholder_token sks --stop-token ###",
		"--moe-token-dispatcher-type alltoall --moe-token-drop-policy probs " +
			"--calculate-per-token-loss pretrain.py --tokens-per-sample 512",
		"--json-keys text --input_key context_messages --label-key answer2 " +
			"data.prompt_key=prompt --metric_key_prefix eval --key-padding-mask yes",
		"--use_auth_token --do_train --use-auth-token train.py --token True --hub_token None " +
			"--no-password postgres --two-pass encode",
		"--token-file secrets/hf --api-key-env OPENAI_API_KEY --ssl-keyfile key.pem " +
			"--private-key ~/.ssh/id --credentials creds.json",
		"--api-key $KEY --token=${HF_TOKEN} wandb.api_key=${oc.env:KEY} TOKEN= python https://me:$PASSWORD@host",
		"tokenizer.path=gpt2-medium model.tokenizer.eos_token=EOS data.token.dropout=0.1 " +
			"db@backup=mysql hydra/launcher=submitit",
		"--rdzv-endpoint node1:29500 --image nvcr.io/nvidia/pytorch:24.01@sha256:0123 " +
			"me@node1:/data --user 1000:1000 --monitor val:recall@10",
		"--token_type bpe --token-dropout 0.1 --num_key_value_heads 8 --cache-key 2026-12-25 " +
			"--image_token IMG_CONTEXT",
	} {
		for _, command := range [][]string{strings.Fields(line), {"sh", "-c", line}} {
			redactor := &Redactor{}
			redactor.LearnCommand(command)
			got := redactor.RedactCommand(command)
			if !slices.Equal(got, command) {
				t.Errorf("%q becomes\n%q", command, got)
			}
		}
	}
}

func FuzzRedact(f *testing.F) {
	f.Add(token, "sh -c 'x --token \\\n\"a\\\" https://me:b@c' api_key: é"+token, 9)
	f.Fuzz(func(t *testing.T, value, text string, cut int) {
		redactor := redactorFor("PASSWORD=" + value)
		redactor.LearnCommand([]string{value, text})
		redactor.RedactCommand([]string{value, text})
		redactor.Slice(text, min(max(cut, 0), len(text)), len(text))
		if utf8.ValidString(text) && !utf8.ValidString(redactor.Redact(text)) {
			t.Errorf("a character of %q was split", text)
		}
	})
}
