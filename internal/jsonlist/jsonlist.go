// Package jsonlist reads a Kubernetes list as it arrives, with one item in memory at a time.
package jsonlist

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// What to accept for one object's metadata, and for that of a list's items.
const (
	Metadata     = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
	MetadataList = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
)

// Read passes each item, of at most about maxItem bytes, to visit. An item is valid until the next.
func Read(list io.Reader, maxItem int64, visit func(json.RawMessage) error) (meta metav1.ListMeta, err error) {
	limited := &io.LimitedReader{R: list, N: maxItem}
	decoder := json.NewDecoder(limited)
	var item json.RawMessage
	readItem := func() error {
		limited.N = maxItem
		if err := decoder.Decode(&item); err != nil {
			return err
		}
		return visit(item)
	}
	err = EachMember(decoder, func() error {
		switch name, err := decoder.Token(); {
		case err != nil:
			return err
		case name == "metadata":
			return decoder.Decode(&meta)
		case name == "items":
			return EachMember(decoder, readItem)
		}
		return decoder.Decode(&item)
	})
	switch {
	case err != nil && limited.N <= 0:
		err = fmt.Errorf("an item of the list has over %d bytes", maxItem)
	case errors.Is(err, io.EOF):
		err = io.ErrUnexpectedEOF
	}
	return meta, err
}

// EachMember calls read until the object or array that comes next has ended. It takes null for an empty one.
func EachMember(from *json.Decoder, read func() error) error {
	if opening, err := from.Token(); err != nil || opening == nil {
		return err
	}
	for from.More() {
		if err := read(); err != nil {
			return err
		}
	}
	_, err := from.Token()
	return err
}
