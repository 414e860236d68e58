package channel

import (
	"bytes"
	"errors"
	"fmt"
	"net/http"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/metarelay/metarelay/pkg/protocol"
)

// pair is both ends, with the encoding between them.
type pair struct {
	node  Node
	cloud *Cloud
}

func across(t rapid.TB, frame protocol.Frame) (protocol.Frame, int) {
	encoded := protocol.Encode(frame)
	decoded, err := protocol.Decode(encoded, protocol.MaxUpstream)
	if err != nil {
		t.Fatal(err)
	}
	return decoded, len(encoded)
}

// exchange checks that a request and its answer arrive as they are, and returns their bytes and the Audit-Id.
func (p *pair) exchange(t rapid.TB, request protocol.Request, body []byte) (size int, id string) {
	t.Helper()
	frame, up := across(t, p.node.Ask(&request))
	turn, _ := frame.(*protocol.Turn)
	if opening, opens := frame.(*protocol.Channel); opens {
		p.cloud, turn = Accept(opening), &opening.First
	}
	asked, err := p.cloud.Asked(turn)
	if err != nil {
		t.Fatal(err)
	}
	id = asked.Header[auditID][0]
	if request.Header[auditID] == nil {
		delete(asked.Header, auditID)
	}
	if asked.Token != request.Token || asked.URI != request.URI || !bytes.Equal(asked.Body, request.Body) || fmt.Sprint(asked.Header) != fmt.Sprint(request.Header) {
		t.Fatalf("%+v arrived as %+v", request, asked)
	}
	head := &protocol.Response{Status: http.StatusOK, Header: http.Header{auditID: {id}, contentLength: {strconv.Itoa(len(body))}}}
	frame, down := across(t, p.cloud.Answer(head, body))
	turn, _ = frame.(*protocol.Turn)
	answered, got, err := p.node.Answered(turn)
	if err != nil || !reflect.DeepEqual(answered, head) || !bytes.Equal(got, body) {
		t.Fatalf("%+v %q arrived as %+v %q: %v", head, body, answered, got, err)
	}
	return up + down, id
}

func TestEveryMessageArrivesAsItWasSent(t *testing.T) {
	text := rapid.SliceOfN(rapid.ByteRange('a', 'c'), 0, 20)
	rapid.Check(t, func(t *rapid.T) {
		var p pair
		body := bytes.Repeat(text.Draw(t, "first"), rapid.IntRange(0, 3000).Draw(t, "times"))
		edit := func() []byte {
			for range rapid.IntRange(0, 3).Draw(t, "edits") {
				from := rapid.IntRange(0, len(body)).Draw(t, "from")
				body = slices.Concat(body[:from], text.Draw(t, "new"), body[min(from+rapid.IntRange(0, 20).Draw(t, "dropped"), len(body)):])
			}
			return body
		}
		for range 6 {
			request := protocol.Request{Method: "PUT", URI: "/\xff" + string(text.Draw(t, "uri")), Token: "token", Body: edit()}
			if rapid.Bool().Draw(t, "own ID") {
				request.Header = http.Header{auditID: {"the caller's"}}
			}
			p.exchange(t, request, edit())
		}
	})
}

func TestRenewalCostsLittleMoreThanWhatHasChanged(t *testing.T) {
	lease := func(version, renewed int) []byte {
		return fmt.Appendf(nil, `{"resourceVersion":"%d","managedFields":%q,"renewTime":%d,"holder":"shop"}`, version, strings.Repeat("f:spec", 70), renewed)
	}
	var p pair
	ids := map[string]bool{}
	for i := range 20 {
		request := protocol.Request{Method: "PUT", URI: "/leases/shop", Token: strings.Repeat("t", 900), Body: lease(1000+i, 5010+10*i)}
		size, id := p.exchange(t, request, lease(1001+i, 5010+10*i))
		if i > 0 && size > 12 || ids[id] || len(id) != 36 {
			t.Errorf("renewal %d takes %d bytes, and has the ID %q", i, size, id)
		}
		ids[id] = true
	}
	if p.node.Size() > 4<<10 {
		t.Errorf("the channel keeps %d bytes", p.node.Size())
	}
}

func TestTokenIsInNoHistory(t *testing.T) {
	const token = "a-secret-that-nobody-may-guess-piece-by-piece"
	cost := func(guess string) int {
		var p pair
		p.exchange(t, protocol.Request{Method: "GET", URI: "/", Token: token}, nil)
		size, _ := p.exchange(t, protocol.Request{Method: "GET", URI: "/" + guess, Token: token}, nil)
		return size
	}
	wrong := []byte(token)
	slices.Reverse(wrong)
	if right, wrong := cost(token), cost(string(wrong)); right < wrong-3 {
		t.Errorf("the right guess takes %d bytes, and a wrong one %d", right, wrong)
	}
}

func TestLargeMessagesAreLeftOutOrRefused(t *testing.T) {
	large := make([]byte, MaxBody+1)
	if Fits(&protocol.Request{Body: large}) || Fits(&protocol.Request{URI: string(large)}) || Accept(&protocol.Channel{}).Answer(&protocol.Response{}, large) != nil {
		t.Error("a large message is packed")
	}
	bomb := &protocol.Turn{Data: deflate(make([]byte, 10<<20), nil)}
	if _, err := Accept(&protocol.Channel{}).Asked(bomb); !errors.Is(err, protocol.ErrTooLarge) {
		t.Errorf("a bomb gives %v", err)
	}
}

func FuzzAsked(f *testing.F) {
	opening, _ := new(Node).Ask(&protocol.Request{Method: "PUT", URI: "/a", Body: []byte("a body of some length")}).(*protocol.Channel)
	f.Add(byte(protocol.EditedOwn), []byte{3, 0x11, 'x'})
	f.Add(byte(opening.First.Packing), opening.First.Data)
	f.Fuzz(func(t *testing.T, packing byte, data []byte) {
		cloud := Accept(opening)
		for _, turn := range []*protocol.Turn{&opening.First, {Packing: protocol.Packing(packing), Data: data}} {
			if request, err := cloud.Asked(turn); err == nil && (request.More || request.AsNode || len(request.Body) > MaxBody) {
				t.Fatalf("got %+v", request)
			}
		}
	})
}
