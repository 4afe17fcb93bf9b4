package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/idempotency/idempotency"
)

const descriptorHint = `make one with "buf build -o api.binpb" or "protoc --include_imports -o api.binpb FILES"`

// descriptorFlags say where to find a response's type.
type descriptorFlags struct{ path, method string }

func (f *descriptorFlags) add(cmd *cobra.Command) {
	cmd.Flags().StringVarP(&f.path, "descriptor-set", "d", "", "`FILE` from buf build -o, or protoc --include_imports -o")
	cmd.Flags().StringVar(&f.method, "response-of", "", "the `METHOD` in the descriptor set, if WithName keeps its records under another name")
}

// responseType converts one type of message to and from JSON.
type responseType struct {
	message protoreflect.MessageDescriptor
	types   *dynamicpb.Types // for Any fields
}

// descriptors is a descriptor set. It is kept out of the global registry, so the guard
// never applies its policy options. None is needed, since the claim records the TTL.
type descriptors struct {
	files  *protoregistry.Files
	method string // if set, it replaces the record's method
}

// load returns nil if no set was given.
func (f descriptorFlags) load() (_ *descriptors, err error) {
	if f.path == "" {
		return nil, nil
	}
	if f.method != "" {
		f.method, err = parseMethod(f.method)
		if err != nil {
			return nil, exitUsage.errorf("--response-of %w", err)
		}
	}
	files, err := loadFiles(f.path)
	if err != nil {
		return nil, exitUsage.errorf("--descriptor-set: %w", err)
	}
	return &descriptors{files, f.method}, nil
}

func (s *descriptors) methodOf(method string) (protoreflect.MethodDescriptor, error) {
	method = cmp.Or(s.method, method)
	name := strings.Replace(strings.TrimPrefix(method, "/"), "/", ".", 1)
	d, _ := s.files.FindDescriptorByName(protoreflect.FullName(name))
	md, ok := d.(protoreflect.MethodDescriptor)
	if !ok {
		return nil, exitUsage.errorf("--descriptor-set: it has no method %s; if that was renamed, give its new name in --response-of", word(method))
	}
	return md, nil
}

func (s *descriptors) responseOf(method string) (*responseType, error) {
	md, err := s.methodOf(method)
	if err != nil {
		return nil, err
	}
	return &responseType{md.Output(), dynamicpb.NewTypes(s.files)}, nil
}

// named also finds the types that this program has itself, such as google.protobuf.Empty.
func (s *descriptors) named(name protoreflect.FullName) (*responseType, error) {
	for _, files := range []*protoregistry.Files{s.files, protoregistry.GlobalFiles} {
		d, _ := files.FindDescriptorByName(name)
		if md, ok := d.(protoreflect.MessageDescriptor); ok {
			return &responseType{md, dynamicpb.NewTypes(files)}, nil
		}
	}
	return nil, exitUsage.errorf("--descriptor-set: it has no message %s", word(string(name)))
}

// typeOf returns the type of e's response. The record of a step or an operation names it.
func (s *descriptors) typeOf(e idempotency.Entry) (*responseType, error) {
	t, err := s.responseOf(e.Method)
	switch name := e.Response.MessageName(); {
	case name != "" && (e.Step != "" || err != nil):
		return s.named(name)
	case e.Method == "":
		return nil, exitUsage.errorf("--descriptor-set: this answer does not say whose it is; give SCOPE METHOD KEY, or leave the set out")
	default:
		return t, err
	}
}

func loadFiles(path string) (*protoregistry.Files, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var set descriptorpb.FileDescriptorSet
	if err := proto.Unmarshal(data, &set); err != nil || len(set.File) == 0 {
		return nil, errors.New("the file is not a binary FileDescriptorSet; " + descriptorHint)
	}
	if err := addLinkedImports(&set); err != nil {
		return nil, err
	}
	return protodesc.NewFiles(&set)
}

// addLinkedImports supplies the missing imports that this program has itself,
// such as the well-known types and the policy option.
func addLinkedImports(set *descriptorpb.FileDescriptorSet) error {
	have := map[string]bool{}
	for _, file := range set.File {
		have[file.GetName()] = true
	}
	for i := 0; i < len(set.File); i++ { // the set grows
		for _, path := range set.File[i].GetDependency() {
			if have[path] {
				continue
			}
			linked, err := protoregistry.GlobalFiles.FindFileByPath(path)
			if err != nil {
				return fmt.Errorf("it lacks %s, which %s imports; %s", path, set.File[i].GetName(), descriptorHint)
			}
			have[path], set.File = true, append(set.File, protodesc.ToFileDescriptorProto(linked))
		}
	}
	return nil
}

func (t *responseType) parse(data []byte) (proto.Message, error) {
	m := dynamicpb.NewMessage(t.message)
	if err := (protojson.UnmarshalOptions{Resolver: t.types}).Unmarshal(data, m); err != nil {
		return nil, fmt.Errorf("it is not a %s in JSON: %w", t.message.FullName(), err)
	}
	return m, nil
}

func (t *responseType) format(m proto.Message) (json.RawMessage, error) {
	return protojson.MarshalOptions{Resolver: t.types}.Marshal(m)
}

func (t *responseType) formatStored(stored *anypb.Any) (json.RawMessage, error) {
	if name := stored.MessageName(); name != "" && name != t.message.FullName() {
		return nil, fmt.Errorf("it is a %s, but the descriptor set says %s", name, t.message.FullName())
	}
	m := dynamicpb.NewMessage(t.message)
	if err := (proto.UnmarshalOptions{Resolver: t.types}).Unmarshal(stored.GetValue(), m); err != nil {
		return nil, err
	}
	return t.format(m)
}
