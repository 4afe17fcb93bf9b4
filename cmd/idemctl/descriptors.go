package main

import (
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
)

const descriptorHint = `make one with "buf build -o api.binpb" or "protoc --include_imports -o api.binpb FILES"`

func addDescriptorFlag(cmd *cobra.Command, path *string) {
	cmd.Flags().StringVarP(path, "descriptor-set", "d", "", "`FILE` from buf build -o, or protoc --include_imports -o")
}

// responseType converts one method's responses to and from JSON.
type responseType struct {
	message protoreflect.MessageDescriptor
	types   *dynamicpb.Types // for Any fields
}

// loadResponseType keeps the set out of the global registry, so the guard never
// sees its policy options. They are the servers' business: the claim has the TTL.
func loadResponseType(path, method string) (*responseType, error) {
	files, err := loadFiles(path)
	if err != nil {
		return nil, exitUsage.errorf("--descriptor-set: %w", err)
	}
	service, name, _ := strings.Cut(method[1:], "/")
	d, _ := files.FindDescriptorByName(protoreflect.FullName(service + "." + name))
	md, ok := d.(protoreflect.MethodDescriptor)
	if !ok {
		return nil, exitUsage.errorf("--descriptor-set: it has no method %s", word(method))
	}
	return &responseType{md.Output(), dynamicpb.NewTypes(files)}, nil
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
