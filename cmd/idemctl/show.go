package main

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	"github.com/spf13/cobra"
	"google.golang.org/grpc/status"

	"github.com/idempotency/idempotency"
)

func (a *app) showCommand() *cobra.Command {
	var source descriptorFlags
	var keyFile string
	cmd := &cobra.Command{
		Use:   "show (SCOPE METHOD KEY | --id ID)",
		Short: "Show one key's state and answer",
		Long: `Show one key's state and, if it is done, its answer. If it is unknown, show the
cause, the error that its handler returned, and the type of the result that it
needs. List its steps and their states. A key whose answer is an error is "failed".

If servers resume the call, show how often they have, and whether they have given up.
If it is being undone, show the error that it is to end with. An undo that has begun
is listed as the step NAME%undo.

A response is printed as JSON if a descriptor set gives its type. A stored request is
never printed. A result type reads as in Go, with {"id":string,"note"?:string} for an
object whose note may be left out. bytes is base64, time is RFC 3339, and any is not
checked. Under --json, a failed or cancelled key has the state "done", with "failed"
and "cancelled" beside it.

` + targetHelp + "\n\n" + keysHelp,
		Example: `  idemctl show shop pay.Payments/Charge order-17 -d api.binpb
  idemctl show shop shop.Orders/Checkout order-17 --step charge
  idemctl show --id 5f0c6e1d9a7b42c38e11d0a4b6f39c27`,
		RunE: func(cmd *cobra.Command, args []string) error {
			t, err := parseTarget(cmd, args)
			if err != nil {
				return err
			}
			return a.show(cmd.Context(), t, source, keyFile)
		},
	}
	addIDFlag(cmd)
	cmd.Flags().StringArray("step", nil, "the call's step of this `NAME`")
	source.add(cmd)
	addKeyFlag(cmd, &keyFile)
	return cmd
}

func (a *app) show(ctx context.Context, t target, source descriptorFlags, keyFile string) error {
	set, err := source.load()
	if err != nil {
		return err
	}
	keys, err := a.loadKeys(keyFile)
	if err != nil {
		return err
	}
	settler, err := a.newSettler(ctx, keys)
	if err != nil {
		return err
	}
	e, err := t.inspect(ctx, settler.dryRunGuard)
	if err != nil {
		return err
	}
	a.warn(settler, e, nil)
	defer a.suggestCorrections(append([]idempotency.Entry{e}, e.Steps...))
	var response *responseType
	if set != nil && (e.Response != nil || len(e.Messages) > 0) {
		response, err = set.typeOf(e)
		if err != nil {
			return err
		}
	}
	answer := describeAnswer(e, response)
	rows, err := answer.rows()
	if err != nil {
		return err
	}
	return a.print(struct {
		entryJSON
		answerJSON
	}{newEntryJSON(e), answer}, slices.Concat(entryRows(e), rows, stepRows(e)))
}

// answerJSON is a done key's answer, with its text made safe to print.
type answerJSON struct {
	Code     string          `json:"code,omitempty"`
	Message  string          `json:"message,omitempty"`
	Details  []string        `json:"detail_types,omitempty"`
	Response json.RawMessage `json:"response,omitempty"`
	// Messages is a stream's, each as a response is.
	Messages []answerJSON `json:"messages,omitempty"`
	// Result is that of a step or an operation, if it is no protobuf message.
	Result json.RawMessage `json:"result,omitempty"`
	// Wire is the response where it could not be turned into JSON.
	Wire    []byte `json:"response_base64,omitempty"`
	Problem string `json:"problem,omitempty"`
}

func describeAnswer(e idempotency.Entry, response *responseType) (j answerJSON) {
	switch {
	case e.State != idempotency.StateDone:
	case e.Lost != nil:
		j.Problem = oneLine(e.Lost.Error())
	case e.Status != nil, e.Messages != nil:
		j = describeStatus(e.Status)
		for _, m := range e.Messages {
			message := describeAnswer(idempotency.Entry{State: e.State, Response: m}, response)
			message.Code = ""
			j.Messages = append(j.Messages, message)
		}
	case e.JSON != nil:
		j.Code, j.Result = "OK", e.JSON
	case e.Response != nil && response == nil:
		j.Code, j.Wire = "OK", e.Response.GetValue()
		j.Problem = fmt.Sprintf("give --descriptor-set to see the response of %d bytes", len(j.Wire))
	case e.Response != nil:
		j.Code = "OK"
		var err error
		j.Response, err = response.formatStored(e.Response)
		if err != nil {
			j.Wire, j.Problem = e.Response.GetValue(), "the response cannot be shown as JSON: "+oneLine(err.Error())
		}
	}
	return j
}

func describeStatus(st *status.Status) answerJSON {
	j := answerJSON{Code: st.Code().String(), Message: text(st.Message())}
	for _, detail := range st.Proto().GetDetails() {
		j.Details = append(j.Details, text(detail.GetTypeUrl()))
	}
	return j
}

func (j answerJSON) rows() (rows [][]string, _ error) {
	for _, message := range j.Messages {
		more, err := message.rows()
		if err != nil {
			return nil, err
		}
		rows = append(rows, more...)
	}
	name, value := "response", j.Response
	if value == nil {
		name, value = "result", j.Result
	}
	rows = append(rows, j.textRows()...)
	if value == nil {
		return rows, nil
	}
	formatted, err := marshalJSON(value, "")
	return append(rows, []string{name, formatted}), err
}

// textRows has all but the response and the result.
func (j answerJSON) textRows() (rows [][]string) {
	add := func(name, value string) {
		if value != "" {
			rows = append(rows, []string{name, value})
		}
	}
	add("code", j.Code)
	add("message", j.Message)
	for _, detail := range j.Details {
		add("detail", detail)
	}
	add("problem", j.Problem)
	return rows
}
