// Package simnode is a node that speaks the protocol directly and stores nothing.
// Thousands fit in a process, and one can say what no real node would.
package simnode

import (
	"bytes"
	"context"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"sync"

	"github.com/coder/websocket"

	"github.com/metarelay/metarelay/internal/link"
	"github.com/metarelay/metarelay/pkg/protocol"
	"github.com/metarelay/metarelay/test/internal/api"
)

var errDown = errors.New("the link is down")

// Identity is a node's certificate.
type Identity struct{ tls.Certificate }

// NewCSR returns a new key, and a request for a certificate with these names.
func NewCSR(names *x509.CertificateRequest) (*ecdsa.PrivateKey, []byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	csr, err := x509.CreateCertificateRequest(rand.Reader, names, key)
	return key, csr, err
}

// Join trades a token for an identity.
func Join(ctx context.Context, cloud, token, name string) (*Identity, error) {
	// The cloud must ignore the names that a request asks for.
	key, csr, err := NewCSR(&x509.CertificateRequest{DNSNames: []string{protocol.ServerName}})
	if err != nil {
		return nil, err
	}
	body, err := json.Marshal(protocol.JoinRequest{Node: name, CSR: csr})
	if err != nil {
		return nil, err
	}
	client := api.New("https://"+cloud, strings.TrimSpace(token))
	defer client.HTTP.CloseIdleConnections()
	answer := client.Do(ctx, http.MethodPost, protocol.JoinPath, string(body))
	var joined protocol.JoinResponse
	if !answer.OK() || json.Unmarshal(answer.Body, &joined) != nil {
		return nil, errors.New(answer.String())
	}
	return &Identity{tls.Certificate{Certificate: [][]byte{joined.Certificate}, PrivateKey: key}}, nil
}

// Client makes HTTPS requests with the node's certificate.
func (id *Identity) Client() *http.Client {
	return &http.Client{Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: &tls.Config{InsecureSkipVerify: true, Certificates: []tls.Certificate{id.Certificate}}}}
}

// Node is one connection.
type Node struct {
	conn *link.Conn
	stop context.CancelFunc
	done chan struct{}

	mu      sync.Mutex
	streams map[uint64]func(protocol.Encoded)
	last    uint64
}

// Dial connects. ctx bounds only the handshake.
func (id *Identity) Dial(ctx context.Context, cloud string) (*Node, error) {
	ws, _, err := websocket.Dial(ctx, "wss://"+cloud+protocol.LinkPath, &websocket.DialOptions{ //nolint:bodyclose // Dial closes it
		HTTPClient: id.Client(), Subprotocols: []string{protocol.Subprotocol}, HTTPHeader: http.Header{protocol.FeaturesHeader: {protocol.FeatureRepeats}},
	})
	if err != nil {
		return nil, err
	}
	n := &Node{done: make(chan struct{}), streams: map[uint64]func(protocol.Encoded){}, last: protocol.NoticeStream}
	n.conn = link.New(ws, link.Options{ReceiveLimit: protocol.MaxDownstream, SendLimit: protocol.MaxDownstream, Receive: n.receive, TakesRepeats: true})
	ctx, n.stop = context.WithCancel(context.WithoutCancel(ctx))
	go func() {
		defer close(n.done)
		_ = n.conn.Run(ctx) // Connected tells
	}()
	return n, nil
}

// Connected says whether the link is still up.
func (n *Node) Connected() bool {
	select {
	case <-n.done:
		return false
	default:
		return true
	}
}

// Close ends the connection.
func (n *Node) Close() {
	n.stop()
	<-n.done
}

func (n *Node) receive(stream uint64, frame protocol.Encoded) error {
	n.mu.Lock()
	handle := n.streams[stream]
	n.mu.Unlock()
	if handle != nil {
		handle(frame)
	}
	return nil
}

// Open opens a stream with any bytes. handle gets its frames.
func (n *Node) Open(opening protocol.Encoded, handle func(stream uint64, frame protocol.Encoded)) uint64 {
	stream := n.add(handle)
	n.conn.Send(stream, opening, nil)
	return stream
}

func (n *Node) add(handle func(stream uint64, frame protocol.Encoded)) uint64 {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.last++
	stream := n.last
	n.streams[stream] = func(frame protocol.Encoded) { handle(stream, frame) }
	return stream
}

// Send sends a further frame.
func (n *Node) Send(stream uint64, f protocol.Frame) { n.conn.Send(stream, protocol.Encode(f), nil) }

// Ask opens a stream, passes its frames to more until that says no, and closes it. A Refusal is the error.
func (n *Node) Ask(ctx context.Context, question protocol.Frame, more func(protocol.Frame) bool) error {
	ended := make(chan error, 1)
	var over bool
	stream := n.Open(protocol.Encode(question), func(_ uint64, encoded protocol.Encoded) {
		frame, err := protocol.Decode(encoded, protocol.MaxDownstream)
		if refusal, ok := frame.(*protocol.Refusal); ok {
			err = refusal
		}
		if !over && (err != nil || !more(frame)) {
			over = true
			ended <- err
		}
	})
	defer n.Send(stream, &protocol.Cancel{})
	return n.await(ctx, ended)
}

func (n *Node) await(ctx context.Context, ended <-chan error) error {
	select {
	case err := <-ended:
		return err
	case <-n.done:
		return errDown
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Review asks for a verdict.
func (n *Node) Review(ctx context.Context, review *protocol.Review) (verdict *protocol.Verdict, err error) {
	err = n.Ask(ctx, review, func(f protocol.Frame) bool {
		verdict, _ = f.(*protocol.Verdict)
		return false
	})
	return verdict, err
}

// Request has a request with a short answer forwarded.
func (n *Node) Request(ctx context.Context, request *protocol.Request) (answer api.Answer, err error) {
	var body bytes.Buffer
	err = n.Ask(ctx, request, func(f protocol.Frame) bool {
		if head, ok := f.(*protocol.Response); ok {
			answer.Code = head.Status
		}
		piece, ok := f.(*protocol.Body)
		if ok {
			body.Write(piece.Data)
		}
		return !ok || !piece.End
	})
	answer.Body = body.Bytes()
	return answer, err
}
