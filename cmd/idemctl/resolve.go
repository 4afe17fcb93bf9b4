package main

import (
	"encoding/json"
	"io"
	"os"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/store"
)

// resolution is resolve's command line.
type resolution struct {
	settlement
	descriptors             descriptorFlags
	response                string
	code, message           string
	result, typeName        string
	operation, skipKeyCheck bool
}

func (a *app) resolveCommand() *cobra.Command {
	r := &resolution{settlement: settlement{answers: true}}
	cmd := &cobra.Command{
		Use:   "resolve (SCOPE METHOD KEY | --id ID | FILTERS) (--response JSON -d FILE | --result JSON | --code CODE --message TEXT)",
		Short: "Give unknown keys their answer",
		Long: `Give an unknown key its answer: a response, or an error's code and message.

Every retry then gets that answer, and it cannot be changed. It asks first, and
prints an audit line.

A step, or an operation of Do, has the result that its function returns. Give that
in --result as JSON, or for a protobuf message in --response with --type. It must
fit the result type that show prints. If a finished step's result cannot be read,
resolve the step, or its key NAME%fix1, with the result that it is to give.
For an operation, add --operation: its record looks like a gRPC call's.

Resolving a call runs none of its undos. An undo is the step NAME%undo, and only
success finishes it: resolve it with --result '{}', or release it to have it run again.

` + targetHelp + "\n\n" + bulkHelp + `

Filters go only with --code, since a response belongs to one call.

` + keysHelp + `

The keys are tried on up to 200 other answers first. The first key must open one, and
each encrypted one must open with some key. With no keys, none may be encrypted.
--skip-key-check overrides that, as you may need to in an empty store, early in a
rotation, or where services with different keys share a store.`,
		Example: `  idemctl resolve shop pay.Payments/Charge order-17 -d api.binpb --response '{"id": "ch_1"}'
  idemctl resolve shop pay.Payments/Charge order-17 -d api.binpb --response @charge.json
  idemctl resolve shop pay.Payments/Charge order-17 --code FailedPrecondition --message 'card declined'
  idemctl resolve --id 5f0c6e1d9a7b42c38e11d0a4b6f39c27 --result '{"Receipt": "ch_1"}'
  idemctl resolve shop shop.Orders/Checkout order-17 --step charge -d api.binpb --type pay.Charge --response '{"id": "ch_1"}'
  idemctl resolve orders /orders/ship msg-4 --operation --result '"parcel-9"'
  idemctl resolve --cause error --since 1h --until 45m --code Aborted --message 'not charged' --dry-run`,
		RunE: func(cmd *cobra.Command, args []string) error { return a.resolve(cmd, args, r) },
	}
	flags := cmd.Flags()
	flags.StringVar(&r.response, "response", "", "the response as `JSON`, or @FILE, or @- for stdin")
	flags.StringVar(&r.typeName, "type", "", "the full `NAME` of the message in --response, for a step or an operation")
	flags.StringVar(&r.result, "result", "", "a step's or an operation's result as `JSON`, or @FILE, or @- for stdin")
	flags.BoolVar(&r.operation, "operation", false, "the key is that of an operation of Do, not of a gRPC call")
	flags.StringVar(&r.code, "code", "", "the error's gRPC `CODE`: FailedPrecondition, FAILED_PRECONDITION or 9")
	flags.StringVar(&r.message, "message", "", "the error's `TEXT`")
	flags.BoolVar(&r.skipKeyCheck, "skip-key-check", false, "use the first key, or none, whatever the store's other answers suggest")
	r.descriptors.add(cmd)
	r.addFlags(cmd)
	cmd.MarkFlagsOneRequired("response", "code", "result")
	cmd.MarkFlagsMutuallyExclusive("response", "code", "result")
	cmd.MarkFlagsMutuallyExclusive("type", "code", "result")
	cmd.MarkFlagsRequiredTogether("code", "message")
	return cmd
}

func (a *app) resolve(cmd *cobra.Command, args []string, r *resolution) (err error) {
	ctx := cmd.Context()
	if err := a.parseSettlement(cmd, args, &r.settlement); err != nil {
		return err
	}
	if r.code != "" || r.message != "" {
		r.fails = true
		err = r.failure()
	} else {
		err = r.success(a.stdin, cmd.Flags().Changed("result"))
	}
	if err != nil {
		return err
	}

	stored := "in the clear"
	if len(r.keys) > 0 {
		stored = "encrypted"
	}
	if !r.skipKeyCheck {
		r.checkStore = func(st store.Store) error { return a.checkKeys(ctx, st, r.keys) }
	}
	r.question = "Store this answer, " + stored + "? Every retry will get it, and it cannot be changed."
	r.questionForMany = "Store this answer for each, " + stored + "? Their callers will take it as final, and it cannot be changed."
	return a.settle(ctx, &r.settlement)
}

func (r *resolution) failure() error {
	want := strings.ReplaceAll(strings.ToLower(r.code), "_", "")
	for code := codes.Canceled; code <= codes.Unauthenticated; code++ {
		// gRPC's specification and its Go package spell the first code differently.
		if want == strings.ToLower(code.String()) || want == strconv.Itoa(int(code)) || want == "cancelled" {
			return r.give(idempotency.Failed(status.New(code, r.message)), answerJSON{Code: code.String(), Message: text(r.message)})
		}
	}
	return exitUsage.errorf("--code must be a gRPC error code, such as FailedPrecondition or 9; for a success, give --response")
}

func (r *resolution) give(v idempotency.Verdict, answer answerJSON) (err error) {
	r.verdict = v
	r.preview, err = answer.rows()
	return err
}

// success reads the answer. Whether it fits the key is decided when that has been looked at.
func (r *resolution) success(stdin io.Reader, isResult bool) error {
	flag, arg := "--response", r.response
	if isResult {
		flag, arg = "--result", r.result
	}
	switch {
	case r.filter != nil:
		return exitUsage.errorf("%s is one call's answer, so it needs SCOPE METHOD KEY or --id; with filters, give --code", flag)
	case !isResult && r.descriptors.path == "":
		return exitUsage.errorf("--response needs --descriptor-set; %s", descriptorHint)
	}
	set, err := r.descriptors.load()
	if err != nil {
		return err
	}
	data, err := readResponse(arg, stdin)
	switch {
	case err != nil:
		return exitUsage.errorf("%s: %w", flag, err)
	case isResult && (!json.Valid(data) || !utf8.Valid(data)):
		return exitUsage.errorf(`--result is not JSON; a string keeps its quotes, as in '"ch_1"'`)
	}
	r.decide = func(e idempotency.Entry) error {
		switch isFunction := e.Step != "" || r.operation; {
		case isFunction && isResult:
			return r.give(idempotency.Succeeded(json.RawMessage(data)), answerJSON{Code: codes.OK.String(), Result: data})
		case isFunction && r.typeName == "":
			return exitUsage.errorf("a step or an operation has a result of its own type: give --type with --response, or --result if it is no protobuf message")
		case !isFunction && (isResult || r.typeName != ""):
			return exitUsage.errorf("the key is not a step's, and a gRPC call needs its method's --response; give --step, or --operation if it is an operation of Do")
		}
		return r.giveMessage(set, e.Method, data)
	}
	return nil
}

func (r *resolution) giveMessage(set *descriptors, method string, data []byte) error {
	t, err := set.responseOf(method)
	if r.typeName != "" {
		t, err = set.named(protoreflect.FullName(r.typeName))
	}
	if err != nil {
		return err
	}
	response, err := t.parse(data)
	if err != nil {
		return exitUsage.errorf("--response: %w", err)
	}
	formatted, err := t.format(response)
	if err != nil {
		return err
	}
	return r.give(idempotency.Succeeded(response), answerJSON{Code: codes.OK.String(), Response: formatted})
}

func readResponse(arg string, stdin io.Reader) ([]byte, error) {
	if arg == "@-" {
		return io.ReadAll(stdin)
	}
	if path, isFile := strings.CutPrefix(arg, "@"); isFile {
		return os.ReadFile(path)
	}
	return []byte(arg), nil
}
