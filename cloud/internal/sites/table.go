package sites

import (
	"context"
	"fmt"
	"net"
	"strconv"
	"strings"

	"github.com/tidwall/gjson"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
)

// addressesPerCell is how many the apiserver prints.
const addressesPerCell = 3

// endpointsCell is the place of that column. A watch names the columns only in its first event.
func (k Kind) endpointsCell() int {
	if k == EndpointSlices {
		return 3
	}
	return 1
}

func (f *Filter) table(ctx context.Context, answer []byte) ([]byte, error) {
	table := objectOf(string(answer))
	columns := gjson.Parse(table.get("columnDefinitions")).Array()
	if i := f.Kind.endpointsCell(); len(columns) > 0 && (len(columns) <= i || columns[i].Get("name").Str != "Endpoints") {
		return nil, unreadable("a table with other columns")
	}
	var rows []string
	for _, each := range gjson.Parse(table.get("rows")).Array() {
		row, err := f.row(ctx, objectOf(each.Raw), table.get("apiVersion"))
		if err != nil {
			return nil, err
		}
		rows = append(rows, row.String())
	}
	if len(rows) == 0 {
		return answer, nil
	}
	return []byte(table.with("rows", arrayOf(rows)).String() + "\n"), nil
}

func (f *Filter) row(ctx context.Context, row object, tableVersion string) (object, error) {
	whole, cells := row.get("object"), gjson.Parse(row.get("cells")).Array()
	if gjson.Get(whole, "kind").Str != f.Kind.name() || len(cells) <= f.Kind.endpointsCell() {
		return nil, unreadable("a table without its objects")
	}
	shown, confined, err := f.show(ctx, []byte(whole))
	if err != nil {
		return nil, err
	}
	if confined {
		texts := make([]string, len(cells))
		for i, cell := range cells {
			texts[i] = cell.Raw
		}
		texts[f.Kind.endpointsCell()] = string(gjson.AppendJSONString(nil, f.Kind.print(shown)))
		row = row.with("cells", arrayOf(texts))
	}
	switch f.Rows {
	case metav1.IncludeObject:
		return row.with("object", string(shown)), nil
	case metav1.IncludeNone:
		return row.with("object", "null"), nil
	default:
		return row.with("object", fmt.Sprintf(`{"kind":"PartialObjectMetadata","apiVersion":%s,"metadata":%s}`, tableVersion, gjson.GetBytes(shown, "metadata").Raw)), nil
	}
}

// print writes an object's endpoints as the apiserver does in a table.
func (k Kind) print(object []byte) string {
	var addresses []string
	if k == EndpointSlices {
		for _, address := range gjson.GetBytes(object, "endpoints.#.addresses|@flatten").Array() {
			addresses = append(addresses, address.Str)
		}
		if len(addresses) == 0 {
			return "<unset>"
		}
		return abridge(addresses)
	}
	subsets := gjson.GetBytes(object, "subsets").Array()
	if len(subsets) == 0 {
		return "<none>"
	}
	for _, subset := range subsets {
		addresses = append(addresses, printSubset(subset)...)
	}
	return abridge(addresses)
}

func printSubset(subset gjson.Result) (printed []string) {
	addresses, ports := subset.Get("addresses.#.ip").Array(), subset.Get("ports.#.port").Array()
	if len(ports) == 0 {
		for _, address := range addresses {
			printed = append(printed, address.Str)
		}
	}
	for _, port := range ports {
		for _, address := range addresses {
			printed = append(printed, net.JoinHostPort(address.Str, strconv.FormatInt(port.Int(), 10)))
		}
	}
	return printed
}

func abridge(addresses []string) string {
	if more := len(addresses) - addressesPerCell; more > 0 {
		return fmt.Sprintf("%s + %d more...", strings.Join(addresses[:addressesPerCell], ","), more)
	}
	return strings.Join(addresses, ",")
}
