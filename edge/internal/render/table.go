package render

import (
	"bytes"
	"encoding/json"
	"fmt"
	"reflect"
	"time"

	"github.com/tidwall/gjson"
	metatable "k8s.io/apimachinery/pkg/api/meta/table"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	kubejson "k8s.io/apimachinery/pkg/util/json"
	"k8s.io/client-go/util/jsonpath"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// cell is a value of a table, which is any JSON.
type cell = any

// column is a table's column, and how to fill it.
type column struct {
	metav1.TableColumnDefinition
	fill func(object gjson.Result) cell
}

// tableFrame returns the JSON before and after the rows of a table.
func (f *Format) tableFrame(meta metav1.ListMeta, columns []column) (head, tail []byte, err error) {
	table := metav1.Table{ListMeta: meta, Rows: []metav1.TableRow{}}
	table.SetGroupVersionKind(f.metaKind(asTable))
	for _, c := range columns {
		table.ColumnDefinitions = append(table.ColumnDefinitions, c.TableColumnDefinition)
	}
	text, err := json.Marshal(table)
	tail = []byte("]}")
	return bytes.TrimSuffix(text, tail), tail, err
}

// row renders what the apiserver's own printers would, as far as that is known here.
func (f *Format) row(columns []column, object []byte) ([]byte, error) {
	var row metav1.TableRow
	parsed := gjson.ParseBytes(object)
	for _, c := range columns {
		row.Cells = append(row.Cells, c.fill(parsed))
	}
	if f.includeObject == metav1.IncludeObject {
		row.Object.Raw = object
	} else if f.includeObject != metav1.IncludeNone {
		row.Object.Raw = f.partial(object).join()
	}
	return json.Marshal(row)
}

func (f *Format) tableOfOne(object []byte, withColumns bool) (Pieces, error) {
	columns := f.columns()
	row, err := f.row(columns, object)
	if err != nil {
		return nil, err
	}
	if !withColumns {
		columns = nil
	}
	head, tail, err := f.tableFrame(metav1.ListMeta{ResourceVersion: gjson.GetBytes(object, "metadata.resourceVersion").Str}, columns)
	return Pieces{head, row, tail}, err
}

func (f *Format) columns() []column {
	name := text("Name", path("metadata.name"))
	name.Format, name.Description = "name", metav1.ObjectMeta{}.SwaggerDoc()["name"]
	if builtIn := builtInColumns[f.gvr.GroupResource().String()]; builtIn != nil {
		return append([]column{name}, builtIn...)
	}
	if !f.resource.Custom {
		return []column{name, age}
	}
	columns, defined := []column{name}, f.resource.Columns
	if len(defined) == 0 {
		defined = []protocol.Column{{Name: "Age", Type: "date", Description: age.Description, JSONPath: ".metadata.creationTimestamp"}}
	}
	// The columns of one row share one decoded object.
	var raw string
	var decoded map[string]cell
	for _, c := range defined {
		definition := metav1.TableColumnDefinition{Name: c.Name, Type: c.Type, Format: c.Format, Description: c.Description, Priority: c.Priority}
		if c.Description == "" {
			definition.Description = "Custom resource definition column (in JSONPath format): " + c.JSONPath
		}
		finder := jsonpath.New(c.Name).AllowMissingKeys(true)
		invalid := finder.Parse("{" + c.JSONPath + "}")
		columns = append(columns, column{definition, func(object gjson.Result) cell {
			if raw != object.Raw {
				if raw, decoded = object.Raw, nil; kubejson.Unmarshal([]byte(raw), &decoded) != nil {
					return nil
				}
			}
			if invalid != nil {
				return nil
			}
			return customCell(finder, decoded, c.Type)
		}})
	}
	return columns
}

// customCell is nil where the value is missing or not of the column's type.
func customCell(finder *jsonpath.JSONPath, object map[string]cell, columnType string) cell {
	results, err := finder.FindResults(object)
	if err != nil || len(results) == 0 || len(results[0]) == 0 {
		return nil
	}
	value := results[0][0].Interface()
	if columnType == "string" {
		var printed bytes.Buffer
		if finder.PrintResults(&printed, []reflect.Value{reflect.ValueOf(value)}) != nil || value == nil {
			return nil
		}
		return printed.String()
	}
	switch typed := value.(type) {
	case int64:
		if columnType == "integer" || columnType == "number" {
			return typed
		}
	case float64:
		if columnType == "integer" {
			return int64(typed)
		}
		if columnType == "number" {
			return typed
		}
	case bool:
		if columnType == "boolean" {
			return typed
		}
	case string:
		if columnType == "date" {
			return since(typed, "<invalid>")
		}
	}
	return nil
}

func since(timestamp, invalid string) string {
	at, err := time.Parse(time.RFC3339, timestamp)
	if err != nil {
		return invalid
	}
	return fmt.Sprint(metatable.ConvertToHumanReadableDateType(metav1.NewTime(at)))
}
